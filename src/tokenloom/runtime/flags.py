"""Reading the values of flags that any process may have."""


def comma_separated(*values: str) -> list[str]:
    """Returns the items of a flag that may be repeated, and may list several with commas."""
    return [item.strip() for each in values for item in each.split(",") if item.strip()]
