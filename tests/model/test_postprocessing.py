import torch
from support import CPU, make_tiny_model, make_tiny_sample

from frcnn.data.collate import collate_images
from frcnn.model.postprocessing import BoxPredictions, Detections, apply_box_voting


def test_box_voting_averages_only_overlapping_boxes_of_same_class():
    boxes = torch.tensor([[0.0, 0, 10, 10], [2, 0, 12, 10], [9, 9, 20, 20], [30, 30, 30, 30]])
    scores = torch.tensor([[0.6, 0.1], [0.2, 0.9], [0.9, 0], [0.5, 0]])
    predictions = BoxPredictions(boxes[:, None].repeat(1, 2, 1), scores)
    detections = Detections(boxes[[0, 1, 3]], torch.tensor([0, 1, 0]), torch.tensor([0.6, 0.9, 0.5]))
    expected_boxes = torch.tensor([[0.5, 0, 10.5, 10], [1.8, 0, 11.8, 10], [30, 30, 30, 30]])
    actual = apply_box_voting(detections, predictions, 0.4)
    torch.testing.assert_close(actual, detections._replace(boxes=expected_boxes))

    no_detections = detections.select_rows(detections.scores > 1)
    assert apply_box_voting(no_detections, predictions, 0.4).boxes.shape == (0, 4)


@torch.no_grad()
def test_voted_boxes_do_not_depend_on_score_threshold():
    model = make_tiny_model(box_voting=True)
    images = collate_images([make_tiny_sample().image], CPU)
    [all_detections] = model(images, 0).detections
    score_thresh = float(all_detections.scores.median())
    [top_detections] = model(images, score_thresh).detections
    assert 0 < len(top_detections.boxes) < len(all_detections.boxes)
    torch.testing.assert_close(top_detections, all_detections.select_rows(all_detections.scores > score_thresh))


@torch.no_grad()
def test_joint_score_is_class_probability_times_objectness():
    images = collate_images([make_tiny_sample().image], CPU)
    output = make_tiny_model(joint_scores=False)(images, 0)
    joint_output = make_tiny_model(joint_scores=True)(images, 0)
    rois = output.proposals.boxes[output.proposals.valid_mask]
    # Clipping makes the boxes of some anchors equal. NMS keeps the one with the highest objectness.
    is_source_anchor = (rois[:, None] == output.proposals.clipped_boxes[0]).all(2)
    anchor_objectness = output.rpn.objectness_logits[0].softmax(1)[:, 1]
    roi_objectness = (is_source_anchor * anchor_objectness).amax(1, keepdim=True)

    class_scores = output.candidates[0].scores.view(len(rois), -1)
    joint_scores = joint_output.candidates[0].scores.view(len(rois), -1)
    torch.testing.assert_close(joint_scores, class_scores * roi_objectness)
    assert (joint_scores < class_scores).all()
