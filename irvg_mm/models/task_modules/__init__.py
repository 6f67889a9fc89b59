"""Components without learned parameters: assigners, NMS and selection rules."""
