"""The suite that kills real processes to check what Outlive promises."""
