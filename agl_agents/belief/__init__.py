"""The belief agent: a posterior over the goal cell, and planners that value information."""
