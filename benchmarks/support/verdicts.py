"""A figure beside its target."""


class Verdicts:
    def __init__(self) -> None:
        self.missed = 0

    def of(self, met: bool, target: str) -> str:
        self.missed += not met
        return f"target {target}: {'met' if met else 'MISSED'}"
