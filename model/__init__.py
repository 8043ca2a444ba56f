"""The detector, as tensor code. Read it in the paper's order, which `faster_rcnn.py` follows.

Boxes are x1, y1, x2, y2 in continuous pixels of the resized image, and deltas are dx, dy, dw, dh. Shapes use:

    B  images in the batch      H, W  padded image size     h, w  feature map size (H, W divided by the stride)
    A  anchors of all levels    R     RoIs per image        G     ground-truth boxes per image, padded
    C  classes                  S     samples per image     D     detections
    K  anchors per cell         N     candidate boxes

Every image of a batch has the same number of rows. A `valid_mask`, or the label `IGNORE_INDEX`, marks the padding, so
that with VGG16 no shape depends on a value and the host does not synchronize with the device.
"""
