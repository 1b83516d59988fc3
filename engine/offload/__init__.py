"""KV offload: cached pages that leave the prefill pool go to host memory, and then to disk.

The two stores (host.py and disk.py) have all the threads and I/O. The rest is core, which the simulator drives.
"""
