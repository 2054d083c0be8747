package peer;

import io.fabric8.kubernetes.api.model.ConfigMap;
import io.fabric8.kubernetes.api.model.ConfigMapBuilder;
import io.fabric8.kubernetes.api.model.Container;
import io.fabric8.kubernetes.api.model.ContainerBuilder;
import io.fabric8.kubernetes.api.model.IntOrString;
import io.fabric8.kubernetes.api.model.ObjectMeta;
import io.fabric8.kubernetes.api.model.ObjectMetaBuilder;
import io.fabric8.kubernetes.api.model.PodSpec;
import io.fabric8.kubernetes.api.model.PodSpecBuilder;
import io.fabric8.kubernetes.api.model.Service;
import io.fabric8.kubernetes.api.model.ServiceBuilder;
import io.fabric8.kubernetes.api.model.apps.Deployment;
import io.fabric8.kubernetes.api.model.apps.DeploymentBuilder;
import io.javaoperatorsdk.operator.api.config.informer.Informer;
import io.javaoperatorsdk.operator.api.reconciler.Context;
import io.javaoperatorsdk.operator.api.reconciler.ControllerConfiguration;
import io.javaoperatorsdk.operator.api.reconciler.Reconciler;
import io.javaoperatorsdk.operator.api.reconciler.UpdateControl;
import io.javaoperatorsdk.operator.api.reconciler.Workflow;
import io.javaoperatorsdk.operator.api.reconciler.dependent.Dependent;
import io.javaoperatorsdk.operator.processing.dependent.kubernetes.CRUDKubernetesDependentResource;
import io.javaoperatorsdk.operator.processing.dependent.kubernetes.KubernetesDependent;
import java.nio.charset.StandardCharsets;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.HexFormat;
import java.util.Map;

/** Serves a WebPage. The garbage collector deletes its dependents, so there is no finalizer. */
@ControllerConfiguration(fieldManager = Main.FIELD_MANAGER)
@Workflow(
    dependents = {
      @Dependent(name = "html", type = WebPageReconciler.Html.class),
      @Dependent(type = WebPageReconciler.Pods.class, dependsOn = "html"),
      @Dependent(type = WebPageReconciler.Address.class, dependsOn = "html")
    })
public class WebPageReconciler implements Reconciler<WebPage> {
  @Override
  public UpdateControl<WebPage> reconcile(WebPage page, Context<WebPage> context) {
    var pods = context.getSecondaryResource(Deployment.class);
    return Status.report(page, new WebPage(), pods.filter(Pods::isReady).isPresent());
  }

  private static ObjectMeta metadata(WebPage page) {
    return new ObjectMetaBuilder()
        .withName(page.getMetadata().getName())
        .withNamespace(page.getMetadata().getNamespace())
        .addToLabels(Main.OWNER, page.getMetadata().getUid())
        .build();
  }

  private static Map<String, String> podLabels(WebPage page) {
    return Map.of(Main.GROUP + "/webpage", page.getMetadata().getName());
  }

  @KubernetesDependent(informer = @Informer(labelSelector = Main.OWNER))
  public static class Html extends CRUDKubernetesDependentResource<ConfigMap, WebPage> {
    @Override
    protected ConfigMap desired(WebPage page, Context<WebPage> context) {
      return new ConfigMapBuilder()
          .withMetadata(metadata(page))
          .addToData("index.html", page.getSpec().html())
          .build();
    }
  }

  @KubernetesDependent(informer = @Informer(labelSelector = Main.OWNER))
  public static class Address extends CRUDKubernetesDependentResource<Service, WebPage> {
    @Override
    protected Service desired(WebPage page, Context<WebPage> context) {
      return new ServiceBuilder()
          .withMetadata(metadata(page))
          .withNewSpec()
          .withSelector(podLabels(page))
          .addNewPort()
          .withProtocol("TCP")
          .withPort(80)
          .withTargetPort(new IntOrString("http"))
          .endPort()
          .endSpec()
          .build();
    }
  }

  @KubernetesDependent(informer = @Informer(labelSelector = Main.OWNER))
  public static class Pods extends CRUDKubernetesDependentResource<Deployment, WebPage> {
    @Override
    protected Deployment desired(WebPage page, Context<WebPage> context) {
      return new DeploymentBuilder()
          .withMetadata(metadata(page))
          .withNewSpec()
          .withReplicas(page.getSpec().replicas())
          .withNewSelector()
          .withMatchLabels(podLabels(page))
          .endSelector()
          .withNewTemplate()
          .withNewMetadata()
          .withLabels(podLabels(page))
          .addToAnnotations(Main.GROUP + "/html", digest(page.getSpec().html()))
          .endMetadata()
          .withSpec(pod(page))
          .endTemplate()
          .endSpec()
          .build();
    }

    private static boolean isReady(Deployment live) {
      var status = live.getStatus();
      var replicas = live.getSpec().getReplicas();
      return status != null
          && live.getMetadata().getGeneration().equals(status.getObservedGeneration())
          && replicas.equals(status.getUpdatedReplicas())
          && replicas.equals(status.getAvailableReplicas());
    }

    private static PodSpec pod(WebPage page) {
      return new PodSpecBuilder()
          .withContainers(container(page.getSpec()))
          .addNewVolume()
          .withName("html")
          .withNewConfigMap()
          .withName(page.getMetadata().getName())
          .endConfigMap()
          .endVolume()
          .withNewSecurityContext()
          .withRunAsNonRoot(true)
          .withRunAsUser(101L)
          .withNewSeccompProfile(null, "RuntimeDefault")
          .endSecurityContext()
          .build();
    }

    private static Container container(WebPage.Spec spec) {
      var container =
          new ContainerBuilder()
              .withName("server")
              .withImage(spec.image())
              .addNewPort()
              .withName("http")
              .withProtocol("TCP")
              .withContainerPort(8080)
              .endPort()
              .addNewVolumeMount()
              .withName("html")
              .withMountPath("/usr/share/nginx/html")
              .endVolumeMount()
              .withNewSecurityContext()
              .withAllowPrivilegeEscalation(false)
              .withNewCapabilities()
              .withDrop("ALL")
              .endCapabilities()
              .endSecurityContext();
      if (spec.cpu() != null) {
        container.withNewResources().addToRequests("cpu", spec.cpu()).endResources();
      }
      return container.build();
    }

    private static String digest(String text) {
      try {
        var sum =
            MessageDigest.getInstance("SHA-256").digest(text.getBytes(StandardCharsets.UTF_8));
        return "SHA256:" + HexFormat.of().formatHex(sum);
      } catch (NoSuchAlgorithmException missing) {
        throw new IllegalStateException("every JVM has SHA-256", missing);
      }
    }
  }
}
