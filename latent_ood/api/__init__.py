"""The public functions. Each passes its arguments through `io`, and hands the checked arrays down."""
