"""Random programs, run by CPU eager, by the device without fusion, and by the device with it."""
