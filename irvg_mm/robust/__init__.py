"""Generation and review of false alarms for existing records, and the robust test sets."""
