"""The record of one step, and pure functions that replay and differentiate it."""
