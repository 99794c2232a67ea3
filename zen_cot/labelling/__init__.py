"""The methods that label steps, and the model that finds step boundaries."""
