"""Loss functions. Registered losses have the call signature of those in MMDetection."""
