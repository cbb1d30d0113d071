"""What follows when nobody knows whether an attempt took effect."""
