"""The rough figures behind defaults, `init` and `plan`."""

BYTES_PER_TOKEN = 3.5  # for all three languages, until there is a tokenizer
TOKENS_PER_PARAMETER = 20  # about the best use of compute (Hoffmann et al., 2022)
MOST_EPOCHS = 4  # up to here, repeats are about as good as new text (Muennighoff et al., 2023)

_RATES_AT_256 = {"adamw": 2e-3, "muon": 5e-3}


def peak_rate(optimizer: str, hidden: int) -> float:
    """Tuned at a width of 256. At 4,096, AdamW's has fallen to the 3e-4 that Llama had."""
    return float(f"{_RATES_AT_256[optimizer] * (256 / hidden) ** 0.68:.1e}")
