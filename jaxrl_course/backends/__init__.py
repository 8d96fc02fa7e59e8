"""Every choice that depends on the hardware. No other room knows which it is on."""
