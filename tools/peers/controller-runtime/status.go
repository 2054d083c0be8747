package main

import (
	"context"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// report writes Ready and the observed generation, if either has changed. The status must be the primary's own.
func report(ctx context.Context, c client.Client, primary client.Object, status *Status, isReady bool) error {
	before := primary.DeepCopyObject().(client.Object)
	status.ObservedGeneration = primary.GetGeneration()
	ready := metav1.Condition{
		Type: "Ready", Status: metav1.ConditionFalse, Reason: "Waiting", ObservedGeneration: primary.GetGeneration(),
	}
	if isReady {
		ready.Status, ready.Reason = metav1.ConditionTrue, "Reconciled"
	}
	if !meta.SetStatusCondition(&status.Conditions, ready) {
		return nil
	}
	return client.IgnoreNotFound(c.Status().Patch(ctx, primary, client.MergeFrom(before), fieldManager))
}
