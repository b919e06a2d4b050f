"""Reinforcement learning up to the loss: sampling episodes, scoring them, and their advantages."""
