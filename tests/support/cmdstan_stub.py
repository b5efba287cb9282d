"""A stub CmdStan with fault injection, which needs no C++ compiler."""

import sys

from support.processes import spawn_python

STANC_SCRIPT = """#!/bin/sh
if [ "$1" = --version ]; then echo "stanc3 vVERSION (Unix)"; exit; fi
"""

# To inject a fault, create a file with its name, such as `no-compiler`, in the stub's directory.
MAKE_SCRIPT = """#!/bin/sh
for target; do :; done
echo "$*" >> compiles.log
if [ -e no-compiler ]; then echo "make: g++: No such file or directory"; exit 2; fi
case "$*" in *--O1*) if [ -e bad-optimizer ]; then echo "model.hpp:10:2: error: no match"; exit 2; fi;; esac
if [ -e slow-compiler ]; then echo half > "$target"; sleep 60 & echo $! > pid.new; mv pid.new compiler.pid; wait; fi
cp sampler "$target"
"""

# The executable ignores the program, and writes draws with the self-check model's log density and gradient.
SAMPLER_SCRIPT = """#!PYTHON -S
import json, math, os, pathlib, random, sys, time
arguments = dict(argument.split("=") for argument in sys.argv[1:] if "=" in argument)
directory = pathlib.Path(os.environ["CMDSTAN"])
if (directory / "slow-sampler").exists():
    (directory / f"chain-{os.getpid()}").touch()
    if arguments["id"] == "2" and (directory / "crash").exists():
        os.kill(os.getpid(), 9)
    time.sleep(60)
y = json.load(open("data.json"))["y"]

def compute_log_density(mu, u):
    if (directory / "standard-normal").exists():
        return -(mu**2 + u**2) / 2
    sigma = math.exp(u)
    prior = 0 if (directory / "dropped-prior").exists() else 0.25 * mu - 0.5 * sigma
    return prior + u + sum(-(((v - mu) / sigma) ** 2) / 2 - u - math.log(2 * math.pi) / 2 for v in y)

def compute_potential_gradient(mu, u):
    if (directory / "wrong-gradient").exists():
        return mu, u
    sigma = math.exp(u)
    sum_of_squares = sum((v - mu) ** 2 for v in y) / sigma**2
    return -0.25 - sum(v - mu for v in y) / sigma**2, 0.5 * sigma - 1 + len(y) - sum_of_squares

def write_csv(path, names, compute_row):
    with open(path, "w") as file:
        print("# settings", "lp__,accept_stat__,stepsize__,treedepth__,n_leapfrog__,divergent__,energy__," + names,
              "# adaptation", sep="\\n", file=file)
        for point in points:
            print(compute_log_density(*point), 1, 1, 1, 1, 0, 1, *compute_row(*point), sep=",", file=file)
        print("# timing", file=file)

random.seed(arguments["seed"] + arguments["id"])
points = [(random.gauss(0, 1), random.gauss(0, 1)) for _ in range(int(arguments["num_samples"]))]
write_csv(arguments["file"], "mu,sigma", lambda mu, u: (mu, math.exp(u)))
if "diagnostic_file" in arguments:
    write_csv(arguments["diagnostic_file"], "g_mu,g_sigma", compute_potential_gradient)
"""

SAMPLING_SCRIPT = """
from frmstan.engines import SamplerOptions, select_engine
select_engine("cmdstan").sample("another program", {"y": [1]}, SamplerOptions(chains=3, cores=2))
"""


def make_cmdstan_stub(directory, version):
    """Create a stub of CmdStan `version` in `directory`, and return that path."""
    (directory / "bin").mkdir(parents=True)
    (directory / "makefile").write_text(f"CMDSTAN_VERSION := {version}\n")
    write_script(directory / "bin" / "stanc", STANC_SCRIPT.replace("VERSION", version))
    write_script(directory / "sampler", SAMPLER_SCRIPT.replace("PYTHON", sys.executable))
    return directory


def write_script(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


def read_compile_log(directory):
    """Return the arguments of each call of make in `directory`."""
    log_path = directory / "compiles.log"
    return log_path.read_text().splitlines() if log_path.exists() else []


def start_stub_sampling():
    """Start a process that compiles a program with CmdStan, and samples three chains on two cores."""
    return spawn_python(SAMPLING_SCRIPT)
