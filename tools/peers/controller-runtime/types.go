package main

import (
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

var groupVersion = schema.GroupVersion{Group: "examples.reconcilia.dev", Version: "v1"}

// Status is the status of both kinds.
type Status struct {
	ObservedGeneration int64              `json:"observedGeneration,omitempty"`
	Conditions         []metav1.Condition `json:"conditions,omitempty"`
}

// Mirror is data to copy into other namespaces.
type Mirror struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`
	Spec              struct {
		Targets       []string          `json:"targets"`
		ConfigMapName string            `json:"configMapName,omitempty"`
		Data          map[string]string `json:"data,omitempty"`
	} `json:"spec"`
	Status Status `json:"status,omitzero"`
}

// WebPage is one page of HTML, and how to serve it.
type WebPage struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`
	Spec              struct {
		HTML     string            `json:"html"`
		Replicas int32             `json:"replicas"`
		CPU      resource.Quantity `json:"cpu,omitzero"`
		Image    string            `json:"image"`
	} `json:"spec"`
	Status Status `json:"status,omitzero"`
}

// MirrorList is a list of Mirrors.
type MirrorList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`
	Items           []Mirror `json:"items"`
}

// WebPageList is a list of WebPages.
type WebPageList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`
	Items           []WebPage `json:"items"`
}

func (m *Mirror) deepCopy() *Mirror {
	out := *m
	m.DeepCopyInto(&out.ObjectMeta)
	out.Spec.Targets = slices.Clone(m.Spec.Targets)
	out.Spec.Data = maps.Clone(m.Spec.Data)
	out.Status.Conditions = slices.Clone(m.Status.Conditions)
	return &out
}

func (p *WebPage) deepCopy() *WebPage {
	out := *p
	p.DeepCopyInto(&out.ObjectMeta)
	out.Spec.CPU = p.Spec.CPU.DeepCopy()
	out.Status.Conditions = slices.Clone(p.Status.Conditions)
	return &out
}

func copyItems[T any](items []T, deepCopy func(*T) *T) []T {
	out := make([]T, len(items))
	for i := range items {
		out[i] = *deepCopy(&items[i])
	}
	return out
}

// DeepCopyObject implements runtime.Object.
func (m *Mirror) DeepCopyObject() runtime.Object { return m.deepCopy() }

// DeepCopyObject implements runtime.Object.
func (p *WebPage) DeepCopyObject() runtime.Object { return p.deepCopy() }

// DeepCopyObject implements runtime.Object.
func (l *MirrorList) DeepCopyObject() runtime.Object {
	return &MirrorList{l.TypeMeta, *l.DeepCopy(), copyItems(l.Items, (*Mirror).deepCopy)}
}

// DeepCopyObject implements runtime.Object.
func (l *WebPageList) DeepCopyObject() runtime.Object {
	return &WebPageList{l.TypeMeta, *l.DeepCopy(), copyItems(l.Items, (*WebPage).deepCopy)}
}
