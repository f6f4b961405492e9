"""Running an optimizer whose class is not known."""
