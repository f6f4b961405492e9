"""Turning a configuration of DeepSpeed, or accelerate's section for it, into settings."""

from ignite_zero._deepspeed.keys import Section
from ignite_zero._deepspeed.settings import read_settings

__all__ = ["Section", "read_settings"]
