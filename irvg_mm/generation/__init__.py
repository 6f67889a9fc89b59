"""Expressions and false alarms generated from labeled boxes and from synthetic scenes."""
