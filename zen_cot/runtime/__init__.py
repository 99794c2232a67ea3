"""Multi-host coordination and file storage."""
