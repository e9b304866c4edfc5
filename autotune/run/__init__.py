"""The tuner. docs/tuning.md says how a problem travels through these modules."""
