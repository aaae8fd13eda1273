# frozen_string_literal: true

class PicturesController < ActionController::Base
  layout "application"

  helper_method :recent_pictures

  rescue_from Denoised::Error do |error|
    logger.warn(error.message)
    @picture&.destroy
    flash.now[:alert] = explain(error)
    render :index, status: error.is_a?(Denoised::InvalidRequest) ? 422 : 503
  end

  def index; end

  def create
    @picture = pictures.new(prompt: params[:prompt], premium: params[:premium] == "1")
    return redirect_to(root_path, alert: "Describe a picture first.") unless @picture.save

    @picture.submit!(steps: params[:steps])
    FollowPictureJob.perform_later(@picture)
    redirect_to root_path(steps: params[:steps], premium: params[:premium])
  end

  def cancel
    picture = pictures.find(params[:id])
    picture.finish!(Denoised.cancel_job(picture.job_id)) unless picture.finished?
    redirect_to root_path
  end

  private

  # A real app would use current_user.
  def visitor = cookies.signed[:visitor] || (cookies.permanent.signed[:visitor] = SecureRandom.hex)
  def pictures = Picture.where(visitor:)
  def recent_pictures = pictures.with_attached_image.order(id: :desc).limit(24)

  def explain(error)
    case error
    when Denoised::InvalidRequest then error.message.upcase_first
    when Denoised::QueueFull then "The queue is full. Try again in #{error.retry_after.to_f.ceil} s."
    when Denoised::Unavailable then "The image server is starting or out of reach. Try again in a moment."
    else "The image server refused that; the log says why."
    end
  end
end
