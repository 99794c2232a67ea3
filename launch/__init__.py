"""One absl script for each verb."""
