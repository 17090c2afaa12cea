"""What the HTML pages share: one style, one frame and one policy. None of them has a script."""
