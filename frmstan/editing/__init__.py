"""Edited Stan programs, and runs that were made outside frmstan."""
