"""The cost model: FLOPs, bytes moved, saved bytes and peak memory."""
