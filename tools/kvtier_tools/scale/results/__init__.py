"""What a scale test measured, its verdict and its report."""
