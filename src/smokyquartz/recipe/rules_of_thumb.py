"""The rough figures behind defaults, `init` and `plan`."""

BYTES_PER_TOKEN = 3.5  # for all three languages, until there is a tokenizer
TOKENS_PER_PARAMETER = 20  # about the best use of compute (Hoffmann et al., 2022)
MOST_EPOCHS = 4  # up to here, repeats are about as good as new text (Muennighoff et al., 2023)

_RATES_AT_256 = {"adamw": 3e-3, "muon": 3e-3}


def peak_rate(optimizer: str, hidden: int) -> float:
    """It falls to a tenth from a width of 256 to 4,096, where Llama's AdamW had 3e-4."""
    return float(f"{_RATES_AT_256[optimizer] * (256 / hidden) ** 0.83:.1e}")
