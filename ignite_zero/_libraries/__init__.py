"""What this package relies on inside optional packages. Most files are named for their package."""
