"""Probability distributions, as expression trees and in NumPy."""
