"""`[prices]`: what models cost."""

from __future__ import annotations

from pydantic import Field

from .policy import (
    Section,
)


class Price(Section):
    input: float = Field(ge=0, default=0, description="USD per million input tokens.")
    output: float = Field(ge=0, default=0, description="USD per million output tokens.")
    call: float = Field(ge=0, default=0, description="USD per answered call, as for images.")

    def of(self, tokens_in: int, tokens_out: int) -> float:
        return self.call + (tokens_in * self.input + tokens_out * self.output) / 1e6
