"""Claims as a way to ask: what a ResourceClaim means, and how cards look to its selectors."""
