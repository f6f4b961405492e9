"""What this package relies on inside optional packages. Each file is named for the package."""
