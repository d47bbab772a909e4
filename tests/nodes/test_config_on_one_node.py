def test_a_config_that_one_node_cannot_read_refuses_the_job_on_every_node(box, job):
    box.write("here.yaml", "distributed_type: MULTI_GPU\n")
    (code,) = box.check("--config_file", "elsewhere.yaml")["codes"]
    for rank, config in enumerate(["here.yaml", "elsewhere.yaml"]):
        job.start(*job.static(rank), "--config_file", config, "--allow", code)
    assert job.exits() == [78, 78] and not job.has_started()
    assert all("elsewhere.yaml" in node.output for node in job.nodes)
