# frozen_string_literal: true

# Ends a picture even if its FollowPictureJob was lost, as in a restart of this app.
class WebhooksController < ActionController::API
  wrap_parameters false

  def create
    job = Denoised::Webhook.verify!(request.raw_post, request.headers, ENV.fetch("WEBHOOK_SECRET"))
    # By metadata, because a quick job can end before its id has been saved.
    Picture.find_by(id: job.spec.metadata["picture_id"])&.finish!(job)
    head :no_content
  rescue Denoised::InvalidWebhook
    head :unauthorized
  end
end
