"""Hold the code that travels with an export.

It needs transformers. The search for model families, which every training run makes, imports each
module directly in `convert`, so it cannot stand there.
"""
