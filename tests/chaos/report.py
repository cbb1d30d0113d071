"""What a soak prints at its end."""

MOST_SHOWN = 30


def print_figures(figures):
    print("\n".join(f"{number:8,}  {what}" for what, number in sorted(figures.items())))


def conclude(wrongs):
    """Returns the exit status."""
    verdict = f"FAILED: {len(wrongs)} wrong" if wrongs else "Every effect is accounted for."
    print("\n".join([*wrongs[:MOST_SHOWN], verdict]))
    return int(bool(wrongs))
