"""Parsing the command line, and finding the mistakes that it has by itself."""
