"""From an ATen graph to a plan: the contracts that passes and code generators work to, and their driver."""
