"""The steps of CPU work that is neither a dense transformer nor a ResNet.

The models have few layers, so that Inductor compiles them in reasonable time. Their libraries are
imported where they are used, so that no other workload's process holds them.
"""
