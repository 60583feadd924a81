"""Parse counts, rates, token budgets and byte sizes for argparse."""

import argparse
import re

MULTIPLES = {"": 1, "K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}


def count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 10**6):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 1000000")
    return int(text)


def positive(text: str) -> float:
    if not (re.fullmatch(r"\d*\.?\d+([eE][+-]?\d+)?", text) and 1e-6 <= float(text) <= 1e18):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number such as 2.5 or 3e11")
    return float(text)


def tokens(text: str) -> float:
    suffix = text[-1:].upper() if text[-1:].upper() in MULTIPLES else ""
    return positive(text[: len(text) - len(suffix)]) * MULTIPLES[suffix]


def size(text: str) -> int:
    found = re.fullmatch(r"([1-9]\d*)([KMG]?)(?:I?B)?", text.upper())
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 64K, 16M or 1G")
    return int(found[1]) * 1024 ** ["", "K", "M", "G"].index(found[2])
