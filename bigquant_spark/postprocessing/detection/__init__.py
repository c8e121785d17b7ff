"""The parts of `Detections`: head layouts, box arithmetic and non-maximum suppression."""
