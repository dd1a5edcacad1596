"""`reduction="auto"`: the whole batch's result of any function, on top of the loops."""
