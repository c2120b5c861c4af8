import copy

import mgknn
from mgknn.estimators import class_counts


def test_an_attached_classifier_counts_its_labels_once_an_edition(shared_cluster, monkeypatch):
    client, counted, tasks = shared_cluster(2), [], class_counts.tasks_over_rows
    monkeypatch.setattr(class_counts, "tasks_over_rows", lambda *a: counted.append(a) or tasks(*a))

    def publish(labels):
        options = {"outlier_label": "most_frequent", "client": client, "device": "cpu"}
        mgknn.RadiusNeighborsClassifier(**options).fit([[0], [1], [5]], labels).publish("counted")
        counted.clear()

    publish([7, 7, 8])
    with mgknn.attach("counted", client=client) as model:
        for each in model, model, copy.copy(model):
            assert each.predict([[50]]).tolist() == each.outlier_label_ == [7]
        assert len(counted) == 1
        publish([7, 8, 8])
        assert [model.predict([[50]]).item() for _ in range(2)] == [8, 8]
        assert len(counted) == 1
    mgknn.unpublish("counted", client=client)
