"""What users look at: the facts behind `top`, `explain`, the dashboard, `doctor` and the demo.

It may import every package but `cli`.
"""
