"""Tower base classes, weight loading, feature caches and device helpers."""
