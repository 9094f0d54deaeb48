"""Masked PPO for a stack of trials, with rollouts and updates on the device."""
