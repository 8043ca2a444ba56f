from writer_support import make_evaluation_record, make_step_record, read_history, write_metrics_file


def test_update_extends_the_last_window():
    writer = write_metrics_file(map(make_step_record, [1, 2, 3]))
    history = read_history(plot_every=2)
    assert history.get_curve("rpn_loc_loss") == ([2, 3], [1.5, 3])
    writer.write_steps([make_step_record(4)])
    assert history.update().get_curve("rpn_loc_loss") == ([2, 4], [1.5, 3.5])


def test_skipped_steps_are_excluded_from_the_mean():
    write_metrics_file([make_step_record(1, "NaN loss"), make_step_record(2)])
    history = read_history(plot_every=2)
    assert history.get_curve("total_loss") == ([2], [8])
    assert [record["step"] for record in history.skipped_steps] == [1]


def test_map_curves_are_grouped_by_split_and_omit_undefined_values():
    evaluations = [make_evaluation_record(2, "val"), make_evaluation_record(2), make_evaluation_record(4, gt_count=0)]
    write_metrics_file([], evaluations)
    assert read_history(plot_every=2).get_evaluation_curves("map") == {"val": ([2], [1]), "test": ([2], [1])}
