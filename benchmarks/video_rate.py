"""Compare the frame rate of `predict` on a video with that of the detector alone, on frames that are in memory."""

import argparse
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import inputs

from frcnn import Detector
from frcnn.config import PredictConfig
from frcnn.inference import predict_sources

VIDEO_SIZE = (1280, 720)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--load_path", default="voc")
    parser.add_argument("--frames", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()

    detector = Detector.load(options.load_path)
    config = PredictConfig(load_path=options.load_path)
    model_seconds = command_seconds = 0.0
    # The command receives the loaded detector, so that its time has no start-up.
    with tempfile.TemporaryDirectory() as directory, patch.object(Detector, "from_config", return_value=detector):
        video_path = inputs.write_video(Path(directory), options.frames, VIDEO_SIZE)
        frames = [result.image for result in detector.stream(video_path)]  # This is also the warm-up.
        for _ in range(options.rounds):
            start_time = time.perf_counter()
            detector.predict(frames, config.score_thresh)
            middle_time = time.perf_counter()
            predict_sources(config.with_defaults({"out": f"{directory}/out"}), [video_path])
            model_seconds += middle_time - start_time
            command_seconds += time.perf_counter() - middle_time
    frame_count = options.frames * options.rounds
    print(f"detector alone: {frame_count / model_seconds:.3g} frames/s")
    print(f"predict: {frame_count / command_seconds:.3g} frames/s, {model_seconds / command_seconds:.0%} of that")


if __name__ == "__main__":
    main()
