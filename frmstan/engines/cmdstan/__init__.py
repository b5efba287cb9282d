"""The CmdStan engine and its toolchain."""
