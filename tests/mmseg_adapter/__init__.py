import seafec.integrations.mmseg  # noqa: F401  (mmseg cannot be imported before it)
