"""Keeps the tests' own process, and so every reference result, on the CPU."""

import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""
